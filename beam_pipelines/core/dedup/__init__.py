"""Deduplication: finds the exact and near duplicates among normalized posts.

1. `terms` cuts a text into words, emoji and signs (such as `+` or `€`), and hashes them. Letter
   case, punctuation, handles and links are ignored.
2. `fingerprint` makes a post's fingerprint from those hashes. Its `key` is a hash of the whole
   text, which exact duplicates share. Its shingles are the hashes of its word pairs. From the
   shingles come a MinHash signature and its LSH bands, one of which near duplicates very likely
   share. `retweets` tells whether the post is a retweet, and whether it was cut off.
3. `rule` decides. It ranks the posts, pairs those that share a band, and checks each candidate
   pair by the exact Jaccard similarity of its shingles. Of two duplicates, the lower rank stays.

Two modules apply that one rule, and differ only in how they bring the candidates together:

- `partitions` serves rondine-prepare. It shuffles the fingerprints of all blocks between workers.
- `verdicts` serves the stream. It compares one block, in memory, with itself and with the stored
  posts in an `index`.

Test sets are kept out of a dataset in the same way: their posts rank before all others.
docs/dedup.md describes the rule for users.
"""
