"""Sphinx's settings. `make docs` builds the manual into build/docs."""

import inspect
import re
from importlib.metadata import version as installed_version

project = "torchparzen"
release = installed_version(project)
html_title = f"{project} {release}"
html_theme = "furo"
html_show_copyright = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
default_role = "py:obj"

autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes, which say more than the aliases
add_module_names = False
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
napoleon_use_rtype = False


def contents(pages, *options):
    return "\n".join(["", "```{toctree}", ":hidden:", *options, "", *pages, "```", ""])


def add_contents(app, page, source):
    """The sidebar follows two pages' links, so they need no directive that only Sphinx can show."""
    if page == "index":
        for section in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^\| \[.*?\]\((\S+)\.md\)", section, re.MULTILINE)
            source[0] += contents(pages, f":caption: {section.splitlines()[0]}")
    elif page == "reference":
        source[0] += contents(re.findall(r"\((\S+)\.rst\)", source[0]))


def escape_shapes(app, what, name, obj, options, lines):
    """To reStructuredText, the star of (*batch, n) would begin an emphasis."""
    for k, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[k] = re.sub(r"(`+.*?`+)|(?<=[( ])\*(?=[a-z])", lambda m: m[1] or r"\*", line)


def skip_plain_attributes(app, what, name, obj, skip, options):
    """They have no docstring of their own, and the class's describes the public ones."""
    return (
        True
        if what == "class" and not (inspect.isroutine(obj) or isinstance(obj, property))
        else None
    )


def find_in_package(app, env, node, content):
    """A docstring in a subpackage names `log_density` with no prefix."""
    if node["refdomain"] == "py":
        target = f"{project}.{node['reftarget']}"
        return env.domains["py"].resolve_xref(
            env, node["refdoc"], app.builder, node["reftype"], target, node, content
        )


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", escape_shapes, priority=400)  # before Napoleon
    app.connect("autodoc-skip-member", skip_plain_attributes)
    app.connect("missing-reference", find_in_package)
