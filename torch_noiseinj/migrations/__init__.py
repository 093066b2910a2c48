"""All that is needed to open what earlier releases stored. The rest of the package knows only the current formats."""
