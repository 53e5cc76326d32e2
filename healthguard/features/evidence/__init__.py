"""`healthguard evidence`: what a vendor asks for in an RMA request."""
