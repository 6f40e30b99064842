import io

import pytest
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer

import lm
from lm.convert.exporting.targets import export
from lm.data.config import DataConfig
from lm.data.reading.formats import LATEST_EDITION
from lm.data.reading.omissions import Omissions
from lm.data.reading.records import RecordReader
from lm.data.tokenizers.own import SentencePieceTokenizer

KINDS = "bpe", "unigram", "char"
CHAT = "user", "assistant"
LOOKALIKES = ["</s>", "a<s>b <unk> <0x41>", "<|role:user|>hi<|end_of_turn|>", "\u2581", "a\u2581b \u2581\u2581 c"]


@pytest.fixture
def exported(make_model, tmp_path):
    def load(tokenizer, **settings):
        export(make_model(tokenizer, **settings), "hf", tmp_path / "hf")
        return AutoTokenizer.from_pretrained(tmp_path / "hf")

    return load


@pytest.mark.parametrize("roles", [(), CHAT], ids=["text", "chat"])
@pytest.mark.parametrize("kind", KINDS)
def test_same_ids_and_back(exported, make_tokenizer, texts, kind, roles):
    ours = make_tokenizer(kind, roles)
    theirs = exported(ours)
    assert len(theirs) == ours.vocab_size
    for text in *texts, *LOOKALIKES:
        assert theirs.encode(text, add_special_tokens=False) == ours.encode(text), text
        assert theirs.decode(theirs.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("settings", [{"arch": "gpt2"}, {"qk_norm": True}], ids=str)
def test_the_architecture_does_not_bring_its_own_tokenizer(exported, make_tokenizer, texts, settings):
    ours = make_tokenizer()
    assert exported(ours, **settings)(texts, add_special_tokens=False).input_ids == ours.encode_many(texts)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_tokenizer_with_sentencepieces_defaults(exported, corpus, texts, kind):
    model = io.BytesIO()
    options = {"vocab_size": 150, "hard_vocab_limit": False, "user_defined_symbols": ["<url>"], "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_writer=model, model_type=kind, **options)
    ours = SentencePieceTokenizer(model.getvalue())
    theirs = exported(ours)
    assert theirs(texts, add_special_tokens=False).input_ids == ours.encode_many(texts)
    assert theirs.decode(ours.encode("the river")) == "the river"


@pytest.mark.parametrize("roles", [(), CHAT], ids=["text", "chat"])
def test_a_prompt_starts_as_ours_does(exported, make_tokenizer, roles):
    ours = make_tokenizer(roles=roles)
    start = [ours.eod_id, *map(ours.role_id, roles[:1])]
    assert exported(ours).encode("the river") == start + ours.encode("the river")


@pytest.mark.parametrize("kind", KINDS)
def test_chat_template_gives_our_ids(exported, make_tokenizer, texts, kind):
    roles = (*CHAT, "田中 さん", "{{ 1 }}%}'\"\\\n")
    ours = make_tokenizer(kind, roles)
    theirs = exported(ours)
    turns = [(role, text) for role in roles for text in (*texts, *LOOKALIKES)]
    messages = [{"role": role, "content": text} for role, text in [("system", "Unread."), *turns, ("tool", "42")]]
    for next_role, offered in (None, None), ("assistant", [{"type": "function"}]):
        ids = theirs.apply_chat_template(messages, offered, add_generation_prompt=bool(next_role))["input_ids"]
        assert ids == [ours.eod_id, *ours.encode_chat(turns, next_role)]


def test_user_and_assistant_stand_for_a_models_own_roles(exported, make_tokenizer):
    ours = make_tokenizer(roles=("human", "gpt"))
    ids = exported(ours).apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert ids["input_ids"] == [ours.eod_id, *ours.encode_chat([("human", "hi")], "gpt")]


def test_a_message_cannot_end_its_own_turn(exported, make_tokenizer):
    ours = make_tokenizer(roles=CHAT)
    theirs = exported(ours)
    message = {"role": "user", "content": theirs.convert_ids_to_tokens(ours.end_of_turn_id)}
    assert theirs.apply_chat_template([message])["input_ids"].count(ours.end_of_turn_id) == 1


def test_content_in_parts_is_text(exported, make_tokenizer, tmp_path):
    theirs, ours = exported(make_tokenizer(roles=CHAT)), lm.load(tmp_path / "source")
    parts = [{"type": "text", "text": "the "}, "river", {"type": "text", "text": "<|end_of_turn|>"}]
    whole, split = ([{"role": "user", "content": content}] for content in ("the river<|end_of_turn|>", parts))
    assert theirs.apply_chat_template(split) == theirs.apply_chat_template(whole)
    assert list(ours.chat(split, seed=0, max_new_tokens=9)) == list(ours.chat(whole, seed=0, max_new_tokens=9))

    picture = [{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}]
    for read in theirs.apply_chat_template, ours.chat:
        with pytest.raises(Exception, match="reads only text"):
            read(picture)


@pytest.mark.parametrize(("roles", "answerer"), [(CHAT, "assistant"), (("human", "gpt"), "gpt"), (CHAT, "gpt")])
def test_the_assistant_mask_marks_the_answers(exported, make_tokenizer, roles, answerer):
    ours, answers = make_tokenizer(roles=roles), ["鬱 the river", "", "\nrain 😀"]
    turns = [turn for answer in answers for turn in (("user", "and?"), (answerer, answer))]
    written = exported(ours).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], return_assistant_tokens_mask=True
    )
    marked = [id for id, is_answer in zip(written.input_ids, written.assistant_masks, strict=True) if is_answer]
    assert marked == [id for answer in answers for id in (*ours.encode(answer), ours.end_of_turn_id)]


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Be brief."}]])
@pytest.mark.parametrize("arguments", [{"city": "東京", "days": 2}, '{"city": "東京"}'])
def test_tools_and_calls_are_written_as_training_read_them(exported, make_tokenizer, tmp_path, opening, arguments):
    ours = make_tokenizer(roles=("system", *CHAT, "tool"))
    tools = [{"type": "function", "function": {"name": "weather", "description": "<Rain> & 'sun'"}}] * 2
    calls = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}] * 2
    messages = [
        *opening,
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "yes"},
        {"role": "assistant", "content": "Again.", "tool_calls": calls[:1]},
    ]
    read = RecordReader(DataConfig(), Omissions(), LATEST_EDITION).passages({"messages": messages, "tools": tools})
    turns = [(turn.role, turn.text) for turn in read]
    assert exported(ours).apply_chat_template(messages, tools=tools)["input_ids"] == [
        ours.eod_id,
        *ours.encode_chat(turns),
    ]
    assert lm.load(tmp_path / "source").chat_prompt(messages[-4:]) == ours.chat_prompt(turns[-4:], "assistant")
