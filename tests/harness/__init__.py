"""What the tests share: jobs of real processes, and a reference to check their results against."""
