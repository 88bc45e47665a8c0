"""One pure parser per outside format: text in, plain values out."""
