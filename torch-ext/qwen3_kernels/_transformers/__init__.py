"""All that knows transformers, which is imported only once one of its models is passed in."""
