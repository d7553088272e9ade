"""S3, and the stores that speak its protocol with more or less care."""
