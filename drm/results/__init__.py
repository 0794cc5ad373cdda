"""What a fit offers: tables, predictions, intervals, checks and ArviZ."""
