"""Everything kept between runs: keys, the database and the receipt logs."""
