"""What differs between devices, behind one interface."""
