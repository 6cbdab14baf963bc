"""The tiny models, made to chat, think and call tools."""

import shutil

MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant: "


def build_chatty(tiny, root):
    """Each mark takes the place of a control character, so the weights stay as they are."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    vocabulary = AutoTokenizer.from_pretrained(tiny / "target").get_vocab()
    for mark, symbol in zip(MARKS, "āĂăĄ", strict=True):
        vocabulary[mark] = vocabulary.pop(symbol)
    bytewise = Tokenizer(models.BPE(vocabulary, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    bytewise.add_tokens(list(MARKS))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="</s>", chat_template=TEMPLATE)
    for name in ("target", "drafter"):
        tokenizer.save_pretrained(shutil.copytree(tiny / name, root / name))
    return root
