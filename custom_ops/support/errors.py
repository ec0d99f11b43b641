"""The error that every layer raises for a problem that the user can fix."""


class OnnxoptError(Exception):
    """Bad input or environment. The message is one or two lines: the cause, then the fix."""


def format_one_line(error: object, limit: int = 400) -> str:
    """Another library's message, short enough to quote in ours."""
    line = " ".join(str(error).split()) or type(error).__name__
    return line if len(line) <= limit else f"{line[: limit // 2]} ... {line[-limit // 2 :]}"


def escape_controls(text: str) -> str:
    """Control characters in a model's names must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
