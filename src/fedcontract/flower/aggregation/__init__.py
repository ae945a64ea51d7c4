"""The checks and the arithmetic that the strategies of both APIs share."""
