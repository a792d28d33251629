"""Sphinx's settings for `make docs`. The site is the README and these pages, and loads nothing from elsewhere."""

project = html_title = "shardwise"
extensions = ["myst_parser"]
html_theme = "furo"
html_copy_source = html_show_copyright = False
highlight_language = "text"
myst_heading_anchors = 3  # named as GitHub names them, so that one link serves both
smartquotes = False  # which would make a dash of the -- in an option
