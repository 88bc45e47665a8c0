"""Results as one HTML file that needs no network. `templates` holds the text, and `static` the styles and scripts."""
