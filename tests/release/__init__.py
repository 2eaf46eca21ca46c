"""What programs and files made with a release may rely on. See README.md."""
