"""What ``analyze`` gives. ``outline`` puts it into words for ``terminal`` and ``page``, whose audio is ``sounds``."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lhotse.cut import Cut

from lhotse_ext.analysis.ledger import Finding
from lhotse_ext.analysis.report import sounds, terminal
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import refuse_to_replace, replacing, user_path

FORMAT = 1

# How both forms of a report begin. An empty file has nothing to lose either.
_START = re.compile(rb'\{\s*"format": \d+,\s*"(ready|wer)"|\s*<!doctype html>.*<title>Analysis of |\Z', re.DOTALL)


@dataclasses.dataclass(repr=False)
class Report:
    """``print(report)`` gives the terminal report. No URL in a report has its query string or password.

    :param dataset: the path that was read, or ``"CutSet"``.
    :param samples: how many were read. A pair counts once.
    :param findings: the gravest first.
    :param fallbacks: in words, what training will do in place of optional fields that are absent.
    :param left_out: in words, what was left unchecked, as by ``quick`` and ``max_samples``.
    :param parts: by part, each section's statistics and the first samples.
    :param size: ``files``, ``bytes`` and ``bytes_per_sample`` on disk.
    :param written: the samples in each file of the clean copy, if one was asked for.
    :param recordings_read: whether the recordings were checked; None if the dataset has none.
    :param thresholds: the limits that were applied, by the name of the check.
    """

    dataset: str
    samples: int
    findings: list[Finding]
    fallbacks: list[str]
    left_out: list[str]
    parts: dict[str, dict[str, Any]]
    size: dict[str, Any]
    written: dict[str, int] | None
    _sounds: dict[str, list[sounds.Sound]] = dataclasses.field(compare=False)
    _: dataclasses.KW_ONLY
    recordings_read: bool | None = None
    thresholds: dict[str, float] = dataclasses.field(default_factory=dict)
    _cuts: Mapping[str, Iterable[Cut]] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ready(self) -> bool:
        """No error was found. :attr:`left_out` says what was not looked at."""
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, as in the JSON file."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        return {"format": FORMAT, "ready": self.ready, **public, "findings": findings}

    def to_text(self, color: bool = False) -> str:
        """The terminal report, with ANSI colours if asked."""
        return terminal.render(self.to_dict(), color)

    def write_json(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write :meth:`to_dict`.

        :param overwrite: replace the file even if it is not an earlier report.
        """
        check_report_path(user_path(path), overwrite)
        write_report(user_path(path), json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")

    def write_html(
        self,
        path: str | os.PathLike[str],
        snac: str | os.PathLike[str] | None = None,
        *,
        decode: bool = False,
        audio: bool | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write one page that needs no other file, with plots. It holds voices only if they are asked for.

        :param snac: a SNAC model's hub name or folder, to play SNAC codes with. A ``.pt`` list names no model
            and has no other audio.
        :param decode: play the first samples' codes, through the models that made them.
        :param audio: play the recordings of the first samples and of each finding's worst clips. By default that is
            done if the dataset was analysed with ``audio=True``.
        :param overwrite: replace the file even if it is not an earlier report.
        """
        from lhotse_ext.analysis.report import page  # It loads jinja2.

        check_report_path(user_path(path), overwrite)
        decoders = sounds.Decoders(os.fspath(snac) if snac else None, decode)
        cuts = self._cuts if (self.recordings_read if audio is None else audio) else None
        write_report(user_path(path), page.render(self.to_dict(), self._sounds, cuts, decoders))

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"Report(ready={self.ready}, samples={self.samples}, findings={[f.check for f in self.findings]})"


def check_report_path(path: Path, overwrite: bool) -> None:
    """Refuse a file that is not an earlier report, as when ``--json`` was taken for a flag and given a manifest."""

    def is_report(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(_START.match(file.read(1024)))

    refuse_to_replace([path], is_report, overwrite)


def write_report(path: Path, text: str) -> None:
    """Write a file whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
