"""What runs on the machine: Python 3.9+, the standard library and the project's pytest only.

The controller sends these modules as source under another package name, so they import each
other relatively and import nothing else of this distribution.
"""
