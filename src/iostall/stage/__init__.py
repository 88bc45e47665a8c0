"""A node-local cache of datasets, and the read path into it.

Like the tracer, this package is loaded into the job's own Python under another name. So it imports only the standard
library, and the rest of iostall only by relative name. A fault here means reading the source.
"""
