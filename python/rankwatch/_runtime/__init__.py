"""What runs beside the script: the link to its keeper, the delivery of faults, and its exits."""
