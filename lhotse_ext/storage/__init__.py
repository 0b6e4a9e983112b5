"""Files of named arrays. :mod:`lhotse_ext.fields` connects them to cuts."""
