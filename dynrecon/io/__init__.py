"""Loading of scans: file formats, options, angles and times, and corrections."""
