entrypoint: sh note.sh
searcher: {name: single, metric: loss}
