from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """One table of the configuration file.

    The docstrings of a subclass and of its fields are the text of docs/reference/settings.md.
    Only docs/generate_settings.py reads the latter, so they add nothing to start-up time.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        # Only `Settings` needs a validator at start-up, and it includes those of its sections.
        defer_build=True,
    )
