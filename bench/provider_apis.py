"""Measures Converse and Interactions against Anthropic's API, all through the native route.

    python -m bench.provider_apis [--workloads paced agent burst] [--rounds 5] [--scale 1]

One gateway process serves all of them in turn. It fails above `bench.dialects.MAX_RATIO`.
"""

from dataclasses import replace

from bench import servers
from bench.dialects import parse_arguments, report_ratios

PROVIDER_SETTINGS = {
    "interactions": 'api = "google-interactions"\napi_key_env = "UPSTREAM_KEY"',
    "converse": 'api = "bedrock-converse"\napi_key_env = "UPSTREAM_KEY"',
    "converse-sigv4": 'api = "bedrock-converse"\ncloud = "bedrock"\nregion = "us-east-1"',
}
FAKE_AWS_VARIABLES = {"AWS_ACCESS_KEY_ID": "AKIDFAKE", "AWS_SECRET_ACCESS_KEY": "not-a-real-secret"}


def main() -> None:
    args = parse_arguments(__doc__)
    with servers.run_upstream() as upstream:
        config = "".join(
            f'[providers.{name}]\nbase_url = "http://127.0.0.1:{upstream.port}"\n{settings}\n'
            for name, settings in PROVIDER_SETTINGS.items()
        )
        variant = servers.Variant(config=config, variables=FAKE_AWS_VARIABLES)
        with servers.run_gateway(args.gateway, variant, upstream.port) as native:
            targets = {name: replace(native, model_prefix=f"{name}/") for name in PROVIDER_SETTINGS}
            report_ratios({"native": native} | targets, args)


if __name__ == "__main__":
    main()
