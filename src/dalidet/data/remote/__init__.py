"""Files on web servers and in object stores."""
