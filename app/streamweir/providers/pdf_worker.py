"""The child process that parses untrusted PDFs. It runs as a script, without the package.

Input: one base64 PDF per line. Output: one line per PDF with three integers, which are the page
count, the UTF-8 size of the text, and whether the text of every page was read. A page count of
zero means that the file is not a readable PDF.
"""

import base64
import io
import re
import signal
import sys
import time
from contextlib import suppress
from typing import Any

_MAX_MEMORY_BYTES = 384 * 2**20
# Admission waits for this process, so the text of a long document is extrapolated from a sample.
_TEXT_TIMEOUT_SECONDS = 0.5
_SAMPLE_STRIDE = 16
_PAGE_OBJECT = re.compile(rb"/Type\s*/Page\b")


def _limit_resources(timeout_seconds: int) -> None:
    if sys.platform != "win32":
        import resource

        signal.alarm(timeout_seconds)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # macOS rejects this limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))


def _measure_pdf(encoded: bytes, text_deadline: float) -> tuple[int, int, int]:
    import pypdfium2  # type: ignore[import-untyped]

    # `altchars` deprecates the standard alphabet, and a client may use either.
    encoded = encoded.translate(bytes.maketrans(b"-_", b"+/"))
    try:
        document = pypdfium2.PdfDocument(base64.b64decode(encoded + b"=="))
    except (pypdfium2.PdfiumError, ValueError):
        return 0, 0, 0
    with document:
        page_count, read_count, text_bytes = len(document), 0, 0
        strides = (range(start, page_count, _SAMPLE_STRIDE) for start in range(_SAMPLE_STRIDE))
        for index in (index for stride in strides for index in stride):
            if index and time.process_time() > text_deadline:
                break
            with suppress(pypdfium2.PdfiumError):
                page = document[index]
                text_bytes += len(page.get_textpage().get_text_range().encode(errors="replace"))
                page.close()
                read_count += 1
        is_exact = read_count == page_count
        with suppress(pypdfium2.PdfiumError):
            page_count = max(page_count, _count_page_objects(document))
    return page_count, text_bytes * page_count // max(read_count, 1), int(is_exact)


def _count_page_objects(document: Any) -> int:
    """PDFium trusts the `/Count` of the page tree, and a provider's parser may not."""
    # Saving unpacks the object streams, and drops unreferenced objects.
    output = io.BytesIO()
    document.save(output)
    return sum(1 for _ in _PAGE_OBJECT.finditer(output.getbuffer()))


def main() -> None:
    _limit_resources(int(sys.argv[1]))
    # The parent writes all input before it reads any output.
    lines = sys.stdin.buffer.readlines()
    text_deadline = time.process_time() + _TEXT_TIMEOUT_SECONDS
    for line in lines:
        sys.stdout.write("{} {} {}\n".format(*_measure_pdf(line, text_deadline)))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
