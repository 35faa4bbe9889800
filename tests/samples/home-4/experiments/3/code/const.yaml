entrypoint: python3 count.py
searcher: {name: single, metric: loss}
