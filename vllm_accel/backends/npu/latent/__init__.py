"""Multi-head latent attention (MLA), as in DeepSeek-V2, V3 and R1, and Kimi-K2.

The cache holds one compressed row for each token, and the two paths differ in what they expand:

- `decode` multiplies the queries up to the latent size, and reads the paged cache as it is.
- `prefill` multiplies the cached rows up to keys and values, which costs less for long queries.

`sparse` takes the first way for every query, over the keys that `indexer` chooses.
"""
