from file_fixtures import small_blocks, write_data_file  # noqa: F401
