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
# These keys show a tweet, or a post of Mastodon or its kin. Only reading such a post whole tells
# whether it is private.
_MAY_BE_PRIVATE = re.compile(
    r'"(?:id_str|author_id|edit_history_\w+|rest_id|rawContent|full_text|screen_name'
    r'|spoiler_text|in_reply_to_id|acct|attributedTo|@context|userId)\\?"'
)
# A string of JSON, which may lack its closing quote.
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def text_of_whole(raw: str) -> str:
    """Returns a whole record that is of no known shape, or "" if it shows something private."""
    return "" if _PRIVATE.search(raw) else raw


def text_of_broken(raw: str) -> str:
    """Returns a damaged record, or "" if it may be private."""
    return "" if _is_cut_off_json(raw) or _MAY_BE_PRIVATE.search(raw) else text_of_whole(raw)


def _is_cut_off_json(raw: str) -> bool:
    """True if an object lacks its start or its end, where the keys that make it private may be.

    The braces are also counted outside strings, since a text may hold some.
    """
    return any(text.count("{") != text.count("}") for text in (raw, _STRING.sub("", raw)))
