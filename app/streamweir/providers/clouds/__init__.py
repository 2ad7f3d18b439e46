"""Request signing for Azure, Bedrock and Vertex, whose SDKs are an optional extra."""
