"""The fork server: a Python that has made the worker's slow imports, and forks when it is told to.

It is started as a worker is, and stays inside ``sitecustomize``. Only a forked worker returns from
there, so that Python goes on to run the script. The worker says in `import_notes` what it imports,
`preload` makes those imports here, and `import_hook` hands them to the new worker as its script
asks for them.
"""
