"""Results as one HTML file that needs no network. Templates hold the words, and `static` the look and the zoom."""
