"""English words that are used as column names."""

import re

# Frequent as column names and rare as values.
_COMMON_NAMES = """
abstract address answer article author body brand caption category city class code colou?r comment company
completion content context country customer date description document email file filename gender genre group
headline id image input instruction item key kind label language location message model name output path
phrase product prompt query question region response review sample score sentence sentiment sex source species
state status subject summary tag target term text time title token topic tweet type url user username value
word x y year
arabic chinese english french german hindi italian japanese portuguese russian spanish src tgt
"""
# These also occur as values, so they are weaker evidence. Words that end titles (`report`) are excluded.
_OTHER_NOUNS = """
account action activity actor age agency agent airline airport album animal area artist aspect batch breed
candidate carrier cause channel chapter character choice claim client club cohort command compound condition
constituency continent county course currency day decision definition degree department destination device
diagnosis dialogue diet direction director discipline disease district division domain dose drug education
emotion employee employer engine entity essay ethnicity event feature feedback field firm flavou?r format fuel
function game gene genus grade handle hypothesis industry ingredient institution insurance intent island job
journal keyword league lemma level link lyric major make manufacturer married material meal method mode
molecule month movie municipality nation nationality neighbou?rhood network note number occupation opinion
organi[sz]ation origin outcome owner package paragraph party passage patient period person phase place
platform player position post premise profession protein province publisher race rank rating reason recipe
religion remark reply role school season sector segment sequence service shape site size skill smiles song
speaker split sport stage statement station store street study style substance supplier surname symbol symptom
task team ticker town trade transcript translation treatment unit utterance variable variety vendor venue
verdict version weekday zone
"""
COMMON_COLUMN_NAME = re.compile(f"({'|'.join(_COMMON_NAMES.split())})s?", re.IGNORECASE)
COLUMN_NOUN = re.compile(f"({'|'.join((_COMMON_NAMES + _OTHER_NOUNS).split())})s?", re.IGNORECASE)
