"""Thin nodes: a schema in, one call into `placement`, a result out."""
