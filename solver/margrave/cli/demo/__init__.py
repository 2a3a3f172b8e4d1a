"""The `margrave demo` command and its data set."""
