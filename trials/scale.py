def add_options(o):
    pass


run = None
