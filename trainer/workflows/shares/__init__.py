"""From posts to a finding: rondine-sample writes a sheet, and rondine-estimate gives shares."""
