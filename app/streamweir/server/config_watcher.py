"""Loads the configuration again on SIGHUP, and when the content of the TOML file changes."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from streamweir.common.errors import ConfigError, report_internal_error
from streamweir.settings import Configuration, Settings
from streamweir.settings.loading import DEFAULT_CONFIG_FILE, read_regular_file, reload_config

_POLL_INTERVAL_SECONDS: Final = 0.2
# How long the content must stay the same, so that a file is not read while it is being written.
_SIGNAL_SETTLE_SECONDS: Final = 0.03
_CHANGE_SETTLE_SECONDS: Final = 0.3
# Longer if something is removed, because a truncated file can be valid TOML.
_REMOVAL_SETTLE_SECONDS: Final = 1
_logger = logging.getLogger("streamweir")


class ConfigWatcher:
    """Polls the content by path, which also detects a rename or a swapped symbolic link.

    `apply` runs on the watcher's thread, and raises `ConfigError` to reject a configuration.
    """

    def __init__(
        self,
        config: Configuration,
        apply: Callable[[Configuration], object],
        *,
        logs_errors: bool = True,
    ) -> None:
        self._config = config
        self._apply = apply
        self._logs_errors = logs_errors
        self._file = config.file or DEFAULT_CONFIG_FILE
        # The content that was last applied or rejected.
        self._handled_text = config.text if self._file.is_file() else None
        self._is_reload_requested = self._is_closed = False
        self._wakeup = threading.Event()
        threading.Thread(target=self._run_polls, name="config", daemon=True).start()

    def request_reload(self) -> None:
        self._is_reload_requested = True
        self._wakeup.set()

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()

    def _run_polls(self) -> None:
        while not self._is_closed:
            self._wakeup.wait(_POLL_INTERVAL_SECONDS)
            self._wakeup.clear()
            is_requested, self._is_reload_requested = self._is_reload_requested, False
            text = read_regular_file(self._file)
            if self._is_closed or not (is_requested or text != self._handled_text):
                continue
            try:
                if not self._try_reload(text, is_requested):
                    self._is_reload_requested |= is_requested
                    continue
            except ConfigError as error:
                if self._logs_errors:
                    _logger.error("The reload failed, and the old configuration stays: %s", error)
            except Exception as error:
                if not self._is_closed:
                    report_internal_error(error)
            self._handled_text = text

    def _try_reload(self, text: str | None, is_requested: bool) -> bool:
        """Returns False if the file no longer has the content `text`."""
        settle_seconds = _SIGNAL_SETTLE_SECONDS if is_requested else _CHANGE_SETTLE_SECONDS
        if not self._is_stable(text, settle_seconds):
            return False
        if not is_requested and self._config.text and text is not None and not text.strip():
            raise ConfigError(f"{self._file} is empty. To apply an empty file, send SIGHUP.")
        config = reload_config(self._config)
        # Without a file at the start, `.env` may now name one.
        self._file = config.file or self._file
        if config.text != text:
            return False
        if _has_removal(self._config.settings, config.settings) and not self._is_stable(
            text, _REMOVAL_SETTLE_SECONDS - settle_seconds
        ):
            return False
        self._apply(config)
        self._config = config
        return True

    def _is_stable(self, text: str | None, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining_seconds, _POLL_INTERVAL_SECONDS / 4))
            if self._is_closed or read_regular_file(self._file) != text:
                return False
        return True


def _has_removal(old: Settings, new: Settings) -> bool:
    """Whether `new` lacks a top-level setting, a key, a key's limit, a provider or an alias."""
    return (
        not old.model_fields_set <= new.model_fields_set
        or not old.providers.keys() <= new.providers.keys()
        or not old.models.keys() <= new.models.keys()
        or any(
            name not in new.keys or not key.model_fields_set <= new.keys[name].model_fields_set
            for name, key in old.keys.items()
        )
    )
