"""Seeds, crossed with a grid and with parameters, on named axes."""

from proxjax.studies.result import Study as Study  # where pickles look for it
