"""Decompression and decoding of byte streams into blocks of complete rows, and incremental pipe reading."""

import codecs
import csv
import gzip
import io
import itertools
import os
import re
import select
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from inlier._io import formats
from inlier._io.header_block import MAX_ANNOTATION_ROWS
from inlier._io.options import (
    MAX_GZIP_RATIO,
    MAX_LINE_LENGTH,
    ExpectedLayout,
    FileOptions,
    TableError,
    quote_text,
)
from inlier._io.table import Table

BLOCK_SIZE_BYTES = 16_000_000
_LEGACY_ENCODINGS = "cp1252", "gb18030"
_NON_ASCII_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][\x40-\xff]*")
_ALSO_GBK = re.compile(rb"([\xc4-\xd7][\xa1-\xbf]){1,2}")  # 女 in GBK is Ů in UTF-8
_MAX_DETECTION_LINES = 20_000
_MAX_QUOTED_CELL_LINES = 1000
# Buffered rows are parsed once the pipe is idle for the first timeout, or the oldest has waited the second.
_IDLE_TIMEOUT_SECONDS = 0.02
_MAX_LATENCY_SECONDS = 0.25


def read_byte_chunks(stream: IO[bytes], source: str, is_gzipped: bool) -> Iterator[bytes]:
    """Iterate over the chunks of `stream`, decompressed if `is_gzipped`."""
    return (
        _decompress_chunks(stream, source) if is_gzipped else iter(lambda: stream.read(BLOCK_SIZE_BYTES), b"")
    )


class TextDecoder:
    """Incremental decoder with encoding detection. `encoding` is None while all bytes are ASCII."""

    def __init__(self, source: str, options: FileOptions) -> None:
        self._source = source
        self._preferred_encoding = options.usual_encoding
        self.encoding = options.encoding
        self.notes = list[str]()

    def decode_blocks(self, chunks: Iterator[bytes]) -> Iterator[str]:
        """Yield the decoded text in blocks that end at row boundaries."""
        pieces = self._decode_chunks(chunks)
        text = next(pieces, "").removeprefix("\ufeff")
        for piece in pieces:
            end = _find_last_row_end(text)
            if len(text) - end > MAX_LINE_LENGTH:
                raise TableError(
                    f"{self._source} has a line of over {MAX_LINE_LENGTH:,} characters, the limit."
                )
            yield text[:end]
            text = text[end:] + piece
        yield text

    def _report_encoding(self, content: bytes, encoding: str) -> None:
        """Report the detected `encoding`. Most bytes are valid cp1252, so only the user can verify it."""
        word = _NON_ASCII_WORD.search(content)
        is_unambiguous = encoding.startswith("utf") and not (word and _ALSO_GBK.fullmatch(word[0]))
        if word and not is_unambiguous and encoding != self._preferred_encoding:
            excerpt = quote_text(word[0].decode(encoding, "replace"))
            self.notes.append(
                f"{self._source} is read as {encoding}, which gives {excerpt} (see --encoding)."
            )

    def _decode_chunks(self, chunks: Iterator[bytes]) -> Iterator[str]:
        """Yield each chunk as text with normalized newlines."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        decoder = None
        for chunk, next_chunk in itertools.pairwise(itertools.chain(chunks, [b""])):
            if self.encoding is None and not chunk.isascii():
                sample = chunk + next_chunk[: next_chunk.find(b"\n") + 1]  # completes a split character
                self.encoding = _detect_encoding(sample, self._preferred_encoding)
                self._report_encoding(sample, self.encoding)
            try:
                decoder = decoder or (self.encoding and codecs.getincrementaldecoder(self.encoding)())
                text = decoder.decode(chunk, not next_chunk) if decoder else chunk.decode("ascii")
            except LookupError:
                raise TableError(
                    f"--encoding {quote_text(str(self.encoding))} is unknown. Try utf-8, cp1252 or gb18030."
                ) from None
            except UnicodeDecodeError as error:
                line = error.object[error.object.rfind(b"\n", 0, error.start) + 1 :][:200].split(b"\n")[0]
                excerpt = quote_text(line.decode(str(self.encoding), "replace").strip(), 60)
                raise TableError(
                    f"{self._source} is not all {self.encoding} text: see the line {excerpt}. "
                    "Correct that line, or name the file's encoding with --encoding, such as cp1252."
                ) from None
            yield newlines.decode(text, not next_chunk)


def _detect_encoding(content: bytes, preferred_encoding: str | None) -> str:
    """Detect the encoding from the distinct non-ASCII words, since digits and repeats mislead chardet."""
    import chardet

    lines = itertools.islice(
        (line for line in content.splitlines() if not line.isascii()), _MAX_DETECTION_LINES
    )
    words = b" ".join(dict.fromkeys(_NON_ASCII_WORD.findall(b" ".join(lines))))
    has_bom = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    as_utf8 = words.decode("utf-8", "ignore")
    if preferred_encoding == "gb18030" and not has_bom and max(as_utf8, default="") < "\u0800":
        # 女 in GBK is also valid UTF-8, but decodes to a letter unlikely in a Chinese table.
        return preferred_encoding
    legacy_encodings = (
        [preferred_encoding]
        if preferred_encoding and not preferred_encoding.startswith("utf")
        else _LEGACY_ENCODINGS
    )
    detected = chardet.detect(
        content[:1000] if has_bom else words,
        include_encodings=["utf-8", "utf-8-sig", "utf-16", *legacy_encodings],
        no_match_encoding=legacy_encodings[0],
        compat_names=False,
    )["encoding"]
    # UTF-8 with one invalid byte must fail at that byte instead of being decoded as another encoding.
    is_mostly_utf8 = 2 * _count_non_ascii(as_utf8.encode()) > _count_non_ascii(words)
    return "utf-8" if is_mostly_utf8 and not has_bom else codecs.lookup(detected or legacy_encodings[0]).name


def _count_non_ascii(content: bytes) -> int:
    return len(content) - len(content.decode("ascii", "ignore"))


def _decompress_chunks(stream: IO[bytes], source: str) -> Iterator[bytes]:
    size = 0
    try:
        with gzip.GzipFile(fileobj=stream) as gzip_file:
            while chunk := gzip_file.read(BLOCK_SIZE_BYTES):
                size += len(chunk)
                if (
                    size > 2 * BLOCK_SIZE_BYTES
                    and stream.seekable()
                    and size > MAX_GZIP_RATIO * stream.tell()
                ):
                    raise TableError(
                        f"{source} decompresses to over {MAX_GZIP_RATIO} times its size, the limit. "
                        "If that is expected, decompress it first."
                    )
                yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TableError(f"{source} is a damaged gzip file ({error}). Copy or compress it again.") from None


def _find_last_row_end(text: str) -> int:
    """Return the offset after the last line break outside quotes."""
    last_line_end = text.rfind("\n") + 1
    end = last_line_end
    quote_count = text.count('"', 0, end) if '"' in text else 0
    for _ in range(_MAX_QUOTED_CELL_LINES):
        if quote_count % 2 == 0:
            return end
        start = text.rfind("\n", 0, end - 1) + 1
        quote_count = quote_count - text.count('"', start, end)
        end = start
    return last_line_end  # the unmatched quote is a literal character, as in 5" pipe


def read_pipe_tables(
    stream: io.BufferedReader,
    options: FileOptions,
    parse: Callable[[Iterator[bytes], FileOptions], Iterator[Table]],
) -> Iterator[Table]:
    """Parse each burst of a pipe as a separate file, with the header and the dialect of the first."""
    dialect = options.usual_layout.dialect
    preamble_line_count = (options.skip or dialect.skip) + dialect.preamble_row_count
    pipe = _PipeBuffer(stream, preamble_line_count + 2 + MAX_ANNOTATION_ROWS * bool(preamble_line_count))
    header = b""
    row_count = 0
    first_table = None
    while not pipe.is_exhausted:
        chunks = pipe.read_burst(header)
        row_offset = row_count
        try:
            for table in parse(chunks, options) if first_table is None or pipe.wait_for_data() else ():
                row_count += len(table)
                first_table = table if first_table is None else first_table
                yield replace(
                    table,
                    row_numbers=table.row_numbers + row_offset,
                    has_header=first_table.has_header,
                    units=first_table.units,
                )
        except TableError as error:
            raise _shift_error_row(error, row_offset) from None
        if first_table is not None and first_table.delimiter:
            header_buffer = io.StringIO()
            csv.writer(header_buffer, delimiter=first_table.delimiter, lineterminator="\n").writerow(
                first_table.columns
            )
            header = header_buffer.getvalue().encode(first_table.encoding or "utf-8")
            options = replace(
                options, header=True, delimiter=first_table.delimiter, encoding=first_table.encoding
            )
        options = replace(options, skip=0, usual_layout=ExpectedLayout())


def _shift_error_row(error: TableError, row_offset: int) -> TableError:
    return TableError(
        re.sub(r"(?<=data row )\d+", lambda row: str(int(row[0]) + row_offset), str(error), count=1)
    )


class _PipeBuffer:
    """Buffers a pipe and splits it into bursts at the writer's pauses."""

    def __init__(self, stream: io.BufferedReader, min_line_count: int) -> None:
        self._stream = stream
        self._pending = bytearray()
        self.is_exhausted = False
        start = stream.peek(4096)
        text_format = formats.detect_text_format(start.decode("latin-1"))
        self._min_line_count = 1 if text_format == "jsonl" else min_line_count
        # These formats cannot be split at a line break, and Windows has no `select` for pipes.
        is_unsplittable = (
            text_format in ("arff", "libsvm") or start.startswith((b"%", b"#")) or b"\0" in start
        )
        self._can_split = os.name == "posix" and not is_unsplittable

    def wait_for_data(self) -> bool:
        """Block until non-blank data is buffered. Return False at the end of the stream."""
        while not self._pending.strip() and not self.is_exhausted:
            self._read_chunk()
        return bool(self._pending.strip())

    def read_burst(self, header: bytes) -> Iterator[bytes]:
        """Yield `header` and the following bytes, up to the next pause at a row boundary."""
        self._pending[:0] = header
        quote_count = 0
        min_line_count = header.count(b"\n") + self._min_line_count
        deadline = time.monotonic() + _MAX_LATENCY_SECONDS
        while not self.is_exhausted:
            if len(self._pending) >= BLOCK_SIZE_BYTES:
                quote_count = quote_count + self._pending.count(b'"')
                min_line_count = 1
                yield self._pop_bytes(len(self._pending))
                deadline = time.monotonic() + _MAX_LATENCY_SECONDS
            elif self._pending and self._has_paused(deadline):
                end = self._pending.rfind(b"\n") + 1
                if (
                    self._pending.count(b"\n") >= min_line_count
                    and (quote_count + self._pending.count(b'"', 0, end)) % 2 == 0
                ):
                    self._min_line_count = 1
                    yield self._pop_bytes(end)
                    return
                deadline = time.monotonic() + _MAX_LATENCY_SECONDS
            self._read_chunk()
        if self._pending:
            yield self._pop_bytes(len(self._pending))

    def _has_paused(self, deadline: float) -> bool:
        return self._can_split and (
            time.monotonic() > deadline or not select.select([self._stream], [], [], _IDLE_TIMEOUT_SECONDS)[0]
        )

    def _read_chunk(self) -> None:
        self._pending += (chunk := self._stream.read1(1 << 20))
        self.is_exhausted = not chunk

    def _pop_bytes(self, size: int) -> bytes:
        chunk = bytes(self._pending[:size])
        self._pending = self._pending[size:]
        return chunk
