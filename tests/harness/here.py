"""What a rank keeps from one function to the next. A test may set any attribute of this module."""

comm = None
