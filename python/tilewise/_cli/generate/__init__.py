"""`tilewise generate`"""
