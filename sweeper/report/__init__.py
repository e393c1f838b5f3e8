"""All that is shown: terminal output, progress, figures, tables and pages."""
