"""Read local files and Hub datasets into validated rows."""
