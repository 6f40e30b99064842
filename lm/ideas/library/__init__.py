"""The built-in ideas, one to a file of the same name. Each is loaded as a plug-in, and uses only what a user's may."""
