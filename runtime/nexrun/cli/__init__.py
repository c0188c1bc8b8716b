"""The command line. A command imports only what it needs: most never load gevent or the app."""
