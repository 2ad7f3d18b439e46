"""Request encoding that all adapters share: history repair, parameters, options, caching."""
