"""A small corpus in AISHELL-1's layout. Its texts are not what its clips say."""

from tests.support import speech, write_cut

TEXTS = {
    "train": {"S0002": ["甚至 出现", "交易 几乎"], "S0003": ["停滞 的 \uff41", "情况 出现"]},
    "dev": {"S0724": ["交易 出现"]},
    "test": {"S0764": ["一二线 城市"]},
}


def write_aishell(folder):
    root, lines = folder / "data_aishell", []
    for split, speakers in TEXTS.items():
        for speaker, texts in speakers.items():
            for text in texts:
                name = f"BAC009{speaker}W{len(lines):04}"
                samples = speech(0.6 + len(lines) / 10, 16000, 2 * len(lines) + 0.3)
                write_cut(root / "wav" / split / speaker / f"{name}.wav", samples, 16000)
                lines.append(f"{name} {text}  \n")
    (root / "transcript").mkdir()
    (root / "transcript/aishell_transcript_v0.8.txt").write_text("".join(lines), encoding="utf-8")
    return root
