"""The closing text, which is printed and goes into summary.txt."""
