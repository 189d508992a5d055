"""Runs a page's Python blocks from top to bottom, as one program."""

from docs.pages import blocks


def run_page(page, device, names_for):
    """`names_for` gives what the reader's program defines: for the page with None, then for each section."""
    names, section = dict(names_for(None)), None
    for block in blocks("python"):
        if block.page != page:
            continue
        if block.section != section:
            section = block.section
            names |= names_for(section)
        # The blank lines make a traceback show the page's own.
        code = "\n" * (block.line - 1) + block.code.replace('"cuda"', f'"{device}"')
        exec(compile(code, page, "exec"), names)
    return names
