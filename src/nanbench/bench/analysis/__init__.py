"""What records show, as values: outcomes, rows, differences and rankings. `report` puts them into words."""
