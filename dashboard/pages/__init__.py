"""What each page shows, as plain data. These shapes are private to the pages."""
