"""Decides whether the text of a record that gave no post may be kept in its reject."""

import re

# These keys and values show a private message or a protected account. A quote may be escaped,
# since Mastodon's events hold a status as a string.
_PRIVATE = re.compile(
    r'"(?:direct_message\w*|message_?[cC]reate|MessageCreate|dm_conversation_id|dmConversation'
    r"|(?:sender|recipient)_(?:id\w*|screen_name)|sender_name|senderName|participants|recipients"
    r"|IsSender|Chat ?History|was_comment|chat\.bsky\.[\w.#]+|Direct\w*TextChat"
    r'|personal_chat|bot_chat|saved_messages|private_(?:group|supergroup|channel))\\?"'
    r'|"(?:protected|is_private|privateAccount)\\?"\s*:\s*t'
    r'|"(?:visibility|subreddit_type)\\?"\s*:\s*(?!\s|null|\\?"(?:public|unlisted|home))'
)
# These keys show a tweet, or a post of Mastodon or its kin. What says that such a post is private
# may come after its text, in the part that is missing.
_MAY_BE_PRIVATE = re.compile(
    r'"(?:id_str|author_id|edit_history_\w+|rest_id|rawContent|full_text|screen_name'
    r'|spoiler_text|in_reply_to_id|acct|attributedTo|@context|userId)\\?"'
)
_BLUESKY_POST = "app.bsky.feed.post"
_BLUESKY_ADDRESS = re.compile(r'\A\s*\{\s*"uri"\s*:\s*"at://[^"]+"|"rkey"\s*:\s*"[^"]+"')


def text_of_whole(raw: str) -> str:
    """Returns a whole record that is of no known shape, or "" if it shows something private."""
    return "" if _PRIVATE.search(raw) else raw


def text_of_broken(raw: str) -> str:
    """Returns a damaged record, or "" if it may be private or a deletion could not find it."""
    if _BLUESKY_POST in raw and not _BLUESKY_ADDRESS.search(raw):
        return ""
    return "" if _MAY_BE_PRIVATE.search(raw) else text_of_whole(raw)
